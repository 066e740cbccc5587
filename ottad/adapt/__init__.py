"""The parts that methods are written from."""
