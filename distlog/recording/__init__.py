"""What runs inside a rank: the recorder, its steps, the error guard and patching."""
