"""Playing labelled streams through the engine, and scoring them."""
