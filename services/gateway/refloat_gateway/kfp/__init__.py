"""The routes under /apis/v2beta1, as kfp.Client calls them."""
