"""What a trial on a priced GPU puts into its training process. It imports torch."""
