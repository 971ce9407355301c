"""A conversation becomes text, and the characters of that text that are trained on.

    turns     any trainer's rows -> one form
    dialect   that form -> the messages that this template wants
    places    where each passage of each turn is in the text, and that none is lost
    frames    the same with one rendering, for a conversation of plain texts
    endings   the tokens with which this template ends an answer
    answers   places and endings -> spans

No template is known by name, and none needs generation markers. Each is asked, by rendering.
"""
