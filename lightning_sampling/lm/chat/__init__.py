"""Render a conversation as text, and find the characters of that text that are trained on.

    turns            read any trainer's or API's turns into one form
    template         render messages with a chat template
    message_format   spell turns as the messages that this template wants
    alignment        find each turn in the rendered text, and check that nothing was lost
    stop_tokens      find the tokens with which this template ends an answer
    renderer         put these together, into a text and the spans of its answers

No template is known by name, and none needs generation markers. What a template does is learned by
rendering small probe conversations with it.
"""
