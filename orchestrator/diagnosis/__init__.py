"""Says why a point scales as it does: its costs by cause, and the lines of the source that they arise on."""
