"""From an upload to a verified engine. All but `job` runs in the confined child."""
