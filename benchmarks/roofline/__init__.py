"""The CPU back end beside what the machine can do: python -m benchmarks.roofline"""
