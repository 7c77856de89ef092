"""Why did one step go as it did?"""
