"""The `reference` back end: plain torch. The oracle for the others, and the fallback."""
