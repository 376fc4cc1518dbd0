"""Jobs whose right answers are known, for `doctor --self-test`. They are copied out, and run as a user's would."""
