"""Code that several families of tasks share."""
