#!/bin/sh
# Runs nginx in front of the replicas, for the chart and for Compose. (Helm reads only files inside the chart.)
#   LONGCAT_REPLICAS  IPv4 addresses or names, space-separated, with or without :PORT. A name may stand for many.
#   LONGCAT_PORT      the port of those that have none
#   LONGCAT_LISTEN    where to listen
set -euf
: "${LONGCAT_REPLICAS:?list the replicas}"
folder=$(mktemp -d)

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

servers=$(list_servers)
echo "${servers:-server 127.0.0.1:1 down;}" >"$folder/servers" # nginx needs a line even before any replica is ready

# A message's content in JSON: a string, or a list of parts. \x5c is a backslash.
string='"(?:[^"\x5c]++|\x5c.)*+"'
content="$string|\[(?:[^]\"]++|$string)*+\]"
cat >"$folder/nginx.conf" <<EOF
daemon off;
pid $folder/pid;
worker_processes 2;
events { worker_connections 8192; }
http {
    access_log off;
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
        # Room for a full context, kept in memory so that the map below can read it.
        client_max_body_size 32m;
        client_body_buffer_size 32m;
        client_body_in_single_buffer on;
        proxy_http_version 1.1;
        proxy_buffering off;
        proxy_connect_timeout 3s;
        proxy_read_timeout 1h;
        # Try another replica if this one is down or draining, as long as the client has been sent nothing.
        proxy_next_upstream error timeout http_503 non_idempotent;
        proxy_next_upstream_tries 3;
        location /v1/ { proxy_pass http://replicas; }
        location = /health { proxy_pass http://replicas; }
        location / { return 404; }
    }
    # A conversation is known by its X-Session-Id header, or else by its first user message, which every turn repeats.
    map \$http_x_session_id \$conversation {
        "" \$first_user_message;
        default \$http_x_session_id;
    }
    map \$request_body \$first_user_message {
        '~(?|"role":\s*"user",\s*"content":\s*($content)|"content":\s*($content),\s*"role":\s*"user")' \$1;
        default \$request_id;
    }
}
EOF
follow_replicas &
exec nginx -e stderr -c "$folder/nginx.conf" "$@"
