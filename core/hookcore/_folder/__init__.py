"""Reading a run's folder, which a trainer may be writing at that moment. It needs no NumPy."""
