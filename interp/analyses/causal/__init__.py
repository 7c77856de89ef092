"""Which parts make the answer?"""
