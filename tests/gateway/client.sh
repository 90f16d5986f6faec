# An app that knows nothing of the gateway. It asks two APIs, plain and streamed, with a tool.
said='"model": "small", "max_tokens": 500, "messages": [{"role": "user", "content": "Weather?"}]'
for stream in false true; do
    curl -sN --retry 2 "$OPENAI_BASE_URL/chat/completions" -H "Authorization: Bearer $OPENAI_API_KEY" \
        -d "{$said, \"stream\": $stream, \"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"weather\"}}]}"
    curl -sN "$ANTHROPIC_BASE_URL/v1/messages" -H "x-api-key: $ANTHROPIC_API_KEY" -H "anthropic-version: 2023-06-01" \
        -d "{$said, \"stream\": $stream, \"tools\": [{\"name\": \"weather\", \"input_schema\": {\"type\": \"object\"}}]}"
done
