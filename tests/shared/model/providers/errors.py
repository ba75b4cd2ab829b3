"""Each provider's errors in its own shape, with what has to be made of them: a failure, its cause, and a wait.

The statuses and codes are from these pages. A message is shortened to the words that matter.
  https://platform.claude.com/docs/en/api/errors
  https://learn.microsoft.com/de-de/microsoft-cloud/dev/dev-proxy/concepts/openai-insufficient-quota
  https://ai.google.dev/gemini-api/docs/troubleshooting and https://github.com/continuedev/continue/issues/10062
  https://api-docs.deepseek.com/quick_start/error_codes
  https://openrouter.ai/docs/api/reference/errors-and-debugging
"""

from tests.shared.model.providers.server import Error


def anthropic(status, kind, message, headers=None, **more):
    return Error(status, {"type": "error", "error": {"type": kind, "message": message, **more}}, headers or {})


def openai(status, code, message, kind="invalid_request_error", headers=None):
    return Error(status, {"error": {"message": message, "type": kind, "param": None, "code": code}}, headers or {})


def gemini(status, name, message, **details):
    listed = [{"@type": f"type.googleapis.com/google.rpc.{kind}", **fields} for kind, fields in details.items()]
    return Error(status, {"error": {"code": status, "message": message, "status": name, "details": listed}})


def mistral(status, kind, message):
    return Error(status, {"object": "error", "message": message, "type": kind, "param": None, "code": None})


def gemini_quota(quota, limit):
    message = f"You exceeded your current quota, please check your plan and billing details. limit: {limit}, model: m"
    violations = {"violations": [{"quotaId": f"GenerateRequests{quota}PerProjectPerModel-FreeTier"}]}
    return gemini(429, "RESOURCE_EXHAUSTED", message, QuotaFailure=violations, RetryInfo={"retryDelay": "26s"})


QUOTA = "You exceeded your current quota, please check your plan and billing details."
INVALID, LIMITED = "invalid_request_error", "rate_limit_error"
DOWN, BUSY, TOO_LONG, REJECTED, DECLINED = "unavailable", "busy", "too_long", "rejected", "declined"

# What is expected is a failure, what is wrong with the account, or the seconds to wait.
ERRORS = {
    "anthropic": [
        (anthropic(400, INVALID, "You have reached your specified API usage limits. Access resumes soon."), "credit"),
        (anthropic(400, INVALID, "You have reached your specified workspace API usage limits."), "credit"),
        (anthropic(400, INVALID, "Your credit balance is too low to access the API."), "credit"),
        (anthropic(400, INVALID, "prompt is too long: 1000100 tokens > 1000000 maximum"), TOO_LONG),
        (anthropic(400, INVALID, "Output blocked by content filtering policy"), DECLINED),
        (anthropic(400, INVALID, "`temperature` is deprecated for this model."), "options"),
        (anthropic(400, INVALID, "messages.0: something else is wrong"), REJECTED),
        (anthropic(401, "authentication_error", "invalid x-api-key"), "key"),
        (anthropic(402, "billing_error", "Check your payment details."), "credit"),
        (anthropic(403, "permission_error", "Your key may not use this."), "key"),
        (anthropic(404, "not_found_error", "model: claude-none"), "model"),
        (anthropic(409, "conflict_error", "Try again."), DOWN),
        (anthropic(413, "request_too_large", "Request exceeds the maximum size"), TOO_LONG),
        (anthropic(429, LIMITED, "Too many tokens.", {"retry-after": "7"}), 7),
        (anthropic(429, LIMITED, "Limit reached.", details={"error_code": "enforced_spend_limit_reached"}), "credit"),
        (anthropic(500, "api_error", "Internal server error"), DOWN),
        (anthropic(504, "timeout_error", "Timed out"), DOWN),
        (anthropic(529, "overloaded_error", "Overloaded"), BUSY),
    ],
    "openai": [
        (openai(429, "insufficient_quota", QUOTA, "insufficient_quota"), "credit"),
        (openai(429, "credit_balance_exhausted", "Nothing is left."), "credit"),
        (openai(429, "organization_spend_limit_exceeded", "A limit is reached."), "credit"),
        (openai(429, "project_spend_limit_exceeded", "A limit is reached."), "credit"),
        (openai(429, "organization_usage_limit_exceeded", "A limit is reached."), "credit"),
        (openai(429, "rate_limit_exceeded", "Rate limit reached. Please try again in 1m3.5s.", "tokens"), 63.5),
        (openai(429, "slow_down", "Slow down.", LIMITED, {"retry-after-ms": "2500"}), 2.5),
        (openai(429, "rate_limit_exceeded", "Request too large on tokens per min (TPM): Limit 30000"), TOO_LONG),
        (openai(400, "context_length_exceeded", "Your input exceeds the context window of this model."), TOO_LONG),
        (openai(400, "invalid_prompt", "Your prompt was flagged as potentially violating our usage policy."), DECLINED),
        (openai(400, None, "Invalid service_tier argument: it is not allowed for this project."), "options"),
        (openai(401, "invalid_api_key", "Incorrect API key provided."), "key"),
        (openai(403, "unsupported_country_region_territory", "Country not supported"), "region"),
        (openai(404, "model_not_found", "The model does not exist."), "model"),
        (openai(500, None, "The server had an error.", "server_error"), DOWN),
        (openai(503, "server_is_overloaded", "Overloaded.", "service_unavailable_error"), BUSY),
    ],
    "gemini": [
        (gemini_quota("PerMinute", 0), "quota"),
        (gemini_quota("PerDay", 20), "quota"),
        (gemini_quota("PerMinute", 10), 26),
        (gemini(429, "RESOURCE_EXHAUSTED", "Your project has exceeded its monthly spending cap."), "credit"),
        (gemini(400, "INVALID_ARGUMENT", "API key not valid.", ErrorInfo={"reason": "API_KEY_INVALID"}), "key"),
        (gemini(400, "FAILED_PRECONDITION", "The free tier is not available in your country."), "region"),
        (gemini(400, "INVALID_ARGUMENT", "The input token count (9) exceeds the maximum number allowed."), TOO_LONG),
        (gemini(400, "INVALID_ARGUMENT", "Request contains an invalid argument."), REJECTED),
        (gemini(403, "PERMISSION_DENIED", "Your API key was reported as leaked."), "key"),
        (gemini(404, "NOT_FOUND", "models/none is not found."), "model"),
        (gemini(500, "INTERNAL", "An internal error has occurred."), DOWN),
        (gemini(503, "UNAVAILABLE", "The model is overloaded."), BUSY),
        (gemini(504, "DEADLINE_EXCEEDED", "The deadline has passed."), DOWN),
    ],
    "deepseek": [
        (openai(400, INVALID, "This model's maximum context length is 1048576 tokens."), TOO_LONG),
        (openai(400, INVALID, "Model Not Exist"), "model"),
        (openai(400, INVALID, "Content Exists Risk"), DECLINED),
        (openai(401, INVALID, "Authentication Fails", "authentication_error"), "key"),
        (openai(402, INVALID, "Insufficient Balance", "unknown_error"), "credit"),
        (openai(422, INVALID, "Invalid Parameters"), REJECTED),
        (openai(429, None, "Rate Limit Reached"), 1),
        (openai(500, None, "Server Error"), DOWN),
        (openai(503, None, "Server Overloaded"), BUSY),
    ],
    "mistral": [
        (mistral(400, "invalid_model", "Invalid model: none"), "model"),
        (
            mistral(400, INVALID, "Prompt contains 9 tokens, too large for model with 8 maximum context length"),
            TOO_LONG,
        ),
        (Error(401, {"detail": "Unauthorized"}), "key"),
        (mistral(402, INVALID, "Payment required"), "credit"),
        (Error(422, {"detail": [{"type": "extra_forbidden", "msg": "Extra inputs are not permitted"}]}), REJECTED),
        (mistral(429, "service_tier_capacity_exceeded", "Service tier capacity exceeded for this model."), 1),
        (Error(502, "<html>Bad Gateway</html>", {"Content-Type": "text/html"}), DOWN),
        (mistral(503, "internal_server_error", "Service unavailable."), BUSY),
    ],
    "openrouter": [
        (openai(402, 402, "This request requires more credits, or fewer max_tokens."), "credit"),
        (openai(408, 408, "Your request timed out"), DOWN),
        (openai(502, 502, "The model is down"), DOWN),
        (Error(200, {"error": {"code": 502, "message": "The provider failed while writing"}}), DOWN),
    ],
    "local": [
        (openai(400, 400, "the request exceeds the available context size", "exceed_context_size_error"), TOO_LONG),
        (openai(400, 400, '"auto" tool choice requires --enable-auto-tool-choice to be set'), "options"),
        (openai(500, 500, "tools param requires --jinja flag", "server_error"), "options"),
        (openai(503, 503, "Loading model", "unavailable_error"), BUSY),
        (Error(404, "Not Found", {"Content-Type": "text/plain"}), "model"),
    ],
    "ollama": [
        (Error(404, {"error": "model 'large' not found"}), "model"),
        (Error(400, {"error": "large does not support tools"}), "options"),
        (Error(503, {"error": "server busy"}), BUSY),
        (Error(200, {"model": "large", "message": {"role": "assistant", "content": "Half a"}, "done": False}), DOWN),
    ],
}
