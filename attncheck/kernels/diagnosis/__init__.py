"""What a failure of a kernel looks like, and which usual mistake explains it."""
