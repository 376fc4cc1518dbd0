"""In a rank: the meter, and the tasks that drive it."""
