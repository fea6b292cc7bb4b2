def letters(prompt, response, **columns):
    return sum("a" <= letter <= "z" for letter in response) / 8
