"""The paths and the header that both lanes know."""

MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
TF_SERVING_PATHS = (
    "/v1/models/{name}",
    "/v1/models/{name}/versions/{version}",
    "/v1/models/{name}/labels/{label}",
)
VERSION_HEADER = "tensorkiln-version"
"""Names the version that answered. Not every body has a place for it."""
