"""The models on this device: those fetched from the hub, and the copies converted from them."""
