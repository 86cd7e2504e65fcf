"""A model as the program that it computes: tracing it, making it fast, and finding its insides."""
