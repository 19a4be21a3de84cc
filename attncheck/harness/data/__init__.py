"""What the other layers pass round: cases, calls, evidence, triggers and reports. Nothing here runs a backend."""
