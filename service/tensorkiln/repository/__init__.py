"""Model repositories: loose files, and the layouts of Triton and TensorFlow Serving."""
