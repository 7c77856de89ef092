"""How much room does each factor take?"""
