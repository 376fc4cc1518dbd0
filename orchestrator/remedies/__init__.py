"""What can be changed about a job: `table` lists the remedies, `remedy` applies one, and `patch` writes it down."""
