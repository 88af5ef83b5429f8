"""What a model computes, written once, and the forms that it takes on disk and on each device."""
