"""What one caller's large requests do to another caller's stream, and to the router's memory."""
