"""What do heads attend to, and why?"""
