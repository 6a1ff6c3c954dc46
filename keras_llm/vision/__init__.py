"""From an image, as users have it, to the arrays that a vision tower and a text model take."""
