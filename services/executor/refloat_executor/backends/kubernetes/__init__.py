"""The back end that runs each attempt as a pod."""
