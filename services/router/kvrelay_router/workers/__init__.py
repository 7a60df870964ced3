"""What the router knows of its workers, and its connections to them."""
