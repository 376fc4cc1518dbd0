"""On one machine: starting a trial's processes, seeing them end, and what they leave behind."""
