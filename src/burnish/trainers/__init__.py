"""The trainers, with TRL's names and signatures, and the methods that they run."""
