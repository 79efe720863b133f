"""The ways in: from a graph that Dynamo or the user traced to Python that calls kernels."""
