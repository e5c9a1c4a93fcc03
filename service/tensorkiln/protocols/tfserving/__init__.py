"""TensorFlow Serving's REST API, for models of any format."""
