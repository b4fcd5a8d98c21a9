"""The parts of `make gpu-check`: its runner and record, and one module of cases for each stage."""
