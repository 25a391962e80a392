"""Project features onto the directions that training occupied, and see what that wins."""
