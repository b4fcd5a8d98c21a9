"""One short file for each training method. A method turns rows into steps; it holds no loop."""
