"""TensorFlow: GraphDef, SavedModel, Keras and Lite."""
