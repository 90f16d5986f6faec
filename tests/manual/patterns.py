REPLIES = {
    "validator=check_total": ['{"port": "Oban", "items": [40, 15], "total": 55}'],
    "My invoice will not open.": ["technical", "billing", "technical", "technical", "technical"],
    "How many pens are in 3 boxes": ["3 x 400 = 1200\nAnswer: 1200", "Answer: 1,200"],
    'What is 1234 x 5678?", schema=int': ["7006652"],
    "Count the weeks on a calendar.": ["2026-05-01"],
}
