"""The validated sweep file, and the points that it expands to."""
