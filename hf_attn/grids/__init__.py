"""Images and video: packed grids with local windows, and multi-axis positions."""
