"""The whole product, with no camera and no config."""
