def decorator_hint(subject, faults): return None
