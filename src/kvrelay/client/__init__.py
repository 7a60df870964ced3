"""The Python clients, the local `Engine`, and programs. Import their names from `kvrelay`."""
