#!/bin/bash
# At the base: alerts for the results that arrive in INBOX, by the rules in RULES.
set -euo pipefail
exec uavcv alert "$INBOX" --rules "$RULES" --state "${STATE:-$INBOX.sent}" "$@"
