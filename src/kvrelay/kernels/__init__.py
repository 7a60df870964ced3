"""The arithmetic of a step, behind one interface with several back ends."""
