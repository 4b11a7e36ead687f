"""Recognises what a module computes, by running copies of it on made-up values, and describes it as a plan."""
