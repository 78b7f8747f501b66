#!/bin/sh
# Runs nginx in front of the replicas, for the chart and for Compose. (Helm reads only files inside the chart.)
#   LONGCAT_REPLICAS     IPv4 addresses or names, space-separated, with or without :PORT. A name may stand for many.
#   LONGCAT_PREFILLERS   the same form. If set, the replicas are decoders, and vllm-router runs too.
#   LONGCAT_PORT         the port of those that have none
#   LONGCAT_LISTEN       where to listen
#   LONGCAT_INNER_PORTS  four ports on loopback, for the router and what it talks to
set -euf
: "${LONGCAT_REPLICAS:?list the replicas}"
folder=$(mktemp -d) prefillers=${LONGCAT_PREFILLERS:-}
unset LONGCAT_PREFILLERS

# nginx could resolve names itself, but it would hash all of a name's addresses as one server.
list_servers() {
    for replica in $LONGCAT_REPLICAS; do
        case $replica in *:*) port=${replica#*:} ;; *) port=${LONGCAT_PORT:-8000} ;; esac
        case ${replica%:*} in
        *[!0-9.]*) getent ahostsv4 "${replica%:*}" ;;
        *) echo "${replica%:*}" ;;
        esac | awk -v port="$port" '{ print "server " $1 ":" port " fail_timeout=5s;" }'
    done | sort -u
}

follow_replicas() {
    while sleep 2 && kill -0 $$ 2>/dev/null; do
        now=$(list_servers)
        if [ "$now" ] && [ "$now" != "$(cat "$folder/servers")" ]; then # a DNS outage keeps the last list
            echo "$now" >"$folder/servers"
            kill -HUP $$ # nginx reloads, and running requests carry on
        fi
    done
}

# Sets nginx's $conversation, by the same signs as longcat_ascend/serving/affinity.py. nginx has no JSON parser, so
# these patterns step over whole values: neither the order of keys nor a lookalike deeper in the body can mislead them.
conversation_maps() {
    string='"(?:[^"\x5c]++|\x5c.)*+"' # \x5c is a backslash
    start='(?:\xef\xbb\xbf)?\s*+' # a file saved on Windows may open with a byte-order mark
    grammar="(?(DEFINE)(?<json>$string|[[{](?:[^][{}\"]++|(?&json))*+[]}]|[-+.\w]++))"
    # From the start of an object to the value of one of its keys; from the start of a list to its first such item.
    field() { printf '%s' "\{\s*+(?:(?!\"(?:$1)\")$string\s*+:\s*+(?&json)\s*+,\s*+)*+\"(?:$1)\"\s*+:\s*+"; }
    item() { printf '%s' "\[\s*+(?:(?!$1)(?&json)\s*+,\s*+)*+"; }
    user="$(field role)\"user\""
    text="$(field text)(?<found>$string)"
    cat <<EOF
    map \$http_x_session_id\$http_x_claude_code_session_id\$http_session_id \$conversation {
        "" \$named_in_body;
        default \$named_in_header;
    }
    map \$http_x_session_id \$named_in_header {
        "" \$http_x_claude_code_session_id\$http_session_id;
        default \$http_x_session_id;
    }
    map \$request_body \$named_in_body {
        '~^$start$(field session_id)(?!"")(?<found>$string)$grammar' \$found;
        '~^$start$(field prompt_cache_key)(?!"")(?<found>$string)$grammar' \$found;
        default \$first_text\$last_text;
    }
    # What the user said first, which every turn repeats: a string, or a list of parts.
    map \$request_body \$opening {
        '~^$start$(field 'messages|input')(?:$(item "$user")$(field content))?+(?<found>(?&json))$grammar' \$found;
    }
    map \$opening \$first_text {
        '~^"' \$opening;
        '~^$(item "$(field text)\"")$text$grammar' \$found;
        default \$request_id;
    }
    map \$opening \$last_text {
        '~^"' \$opening;
        '~^\[\s*+(?:(?:(?=$text))?+(?&json)\s*+,?\s*+)*+$grammar' \$found;
    }
EOF
}

# The router has the prefiller read the prompt, and then the decoder fetch its pages and answer. It sees one of each:
# two more copies of this script, which find the engines, keep conversations in place and avoid one that drains.
start_router() {
    LONGCAT_LISTEN=127.0.0.1:$prefill_port LONGCAT_REPLICAS=$prefillers sh "$0" "$@" &
    # A decoder that fails may have had the pages freed already, so no other decoder gets the same hand-off.
    LONGCAT_LISTEN=127.0.0.1:$decode_port RESEND='' sh "$0" "$@" &
    # It guards none of its routes, hence loopback. With --api-key it would lend that key to clients that have none.
    while kill -0 $$ 2>/dev/null; do
        vllm-router --host 127.0.0.1 --port "$router_port" --prometheus-port "$metrics_port" --log-level warning \
            --vllm-pd-disaggregation --kv-connector mooncake-v2 --policy round_robin \
            --prefill "http://127.0.0.1:$prefill_port" --decode "http://127.0.0.1:$decode_port" \
            --worker-startup-check-interval 1 --health-check-interval-secs 2 --request-timeout-secs 86400 \
            --disable-retries --disable-circuit-breaker --listen-backlog 4096 || sleep 1
    done &
}

router_maps() {
    # Each letter as itself or as a JSON escape. A zero byte would mean UTF-16, which vLLM also reads.
    forbidden=$(for letter in k v _ t r a n s f e r _ p a r a m s; do printf '(?:%s|\\x5cu%04x)' $letter "'$letter"; done)
    cat <<EOF
    upstream router { server 127.0.0.1:$router_port; }
    upstream any_replica { include $folder/servers; }
    map \$request_uri \$next {
        '~^/v1/(chat/completions|completions|messages|responses)(\?|\$)' router;
        default replicas;
    }
    map \$request_method\$request_body \$body_is_clean {
        '~*"$forbidden"\s*+:' "";
        '~\x00' "";
        '~^(POST(?:\xef\xbb\xbf)?\s*+\{|GET\$)' yes;
    }
EOF
}

router_routes() {
    cat <<'EOF'
        recursive_error_pages on;
        default_type application/json;
        location /v1/ {
            auth_request /key;
            error_page 401 @no_key;
            error_page 500 =503 @no_decoder;
            # nginx can judge a body only once it has read it. A mirror reads it, and a missing file then leads on.
            mirror /nothing;
            root /dev/null;
            log_not_found off;
            error_page 404 405 = @checked;
        }
        # A decoder judges the key, so the balancer holds no secret.
        location = /key {
            internal;
            proxy_pass http://any_replica/v1/models;
            proxy_pass_request_body off;
            proxy_set_header Content-Length "";
        }
        location = /nothing { internal; return 204; }
        location @no_key { return 401 '{"error": "Unauthorized"}'; }
        location @no_decoder { return 503 '{"error": "No decoder is ready."}'; }
        location @checked {
            if ($body_is_clean = "") {
                return 400 '{"error": {"message": "Send JSON in UTF-8, without kv_transfer_params.", "code": 400}}';
            }
            proxy_pass http://$next;
            # The router hides why an engine refused a request, and fails with no prefiller. A decoder does neither.
            proxy_intercept_errors on;
            error_page 400 404 422 502 503 = @decoder_alone;
        }
        location @decoder_alone {
            access_log /dev/stderr alone;
            proxy_pass http://replicas;
        }
EOF
}

maps=$(conversation_maps) routes='location /v1/ { proxy_pass http://replicas; }'
if [ "$prefillers" ]; then
    command -v vllm-router >/dev/null || { echo "Prefillers need the image from deploy/router.Dockerfile." >&2; exit 2; }
    read -r router_port metrics_port prefill_port decode_port <<EOF
${LONGCAT_INNER_PORTS:-8081 8082 8083 8084}
EOF
    maps=$maps$(router_maps) routes=$(router_routes)
    start_router "$@"
fi

servers=$(list_servers)
echo "${servers:-server 127.0.0.1:1 down;}" >"$folder/servers" # nginx needs a line even before any replica is ready
cat >"$folder/nginx.conf" <<EOF
daemon off;
pid $folder/pid;
pcre_jit on;
worker_processes 2;
events { worker_connections 8192; }
http {
    access_log off;
    log_format alone '\$time_iso8601 A decoder answered without a prefiller: \$status \$uri';
    client_body_temp_path $folder/body;
    proxy_temp_path $folder/proxy;
    fastcgi_temp_path $folder/fastcgi;
    uwsgi_temp_path $folder/uwsgi;
    scgi_temp_path $folder/scgi;
    upstream replicas {
        zone replicas 1m;
        hash \$conversation consistent;
        include $folder/servers;
    }
    server {
        listen ${LONGCAT_LISTEN:-8080};
        # Room for a full context, kept in memory so that the maps can read it.
        client_max_body_size 32m;
        client_body_buffer_size 33m;
        client_body_in_single_buffer on;
        proxy_http_version 1.1;
        proxy_buffering off;
        proxy_connect_timeout 3s;
        proxy_read_timeout 1h;
        # Try another replica if this one is down or draining, as long as the client has been sent nothing.
        proxy_next_upstream error timeout http_503 ${RESEND-non_idempotent};
        location = /health { proxy_pass http://replicas; }
        location / { return 404; }
$routes
    }
$maps
}
EOF
follow_replicas &
exec nginx -e stderr -c "$folder/nginx.conf" "$@"
