#!/bin/sh
# Runs nginx in front of the replicas, for the chart and for Compose. (Helm reads only files inside the chart.)
#   LONGCAT_REPLICAS       addresses or names, space-separated, with or without :PORT. A name may stand for many.
#   LONGCAT_PORT           the port of those that have none
#   LONGCAT_LISTEN         where to listen
#   LONGCAT_DRAIN_SECONDS  how long running requests may take after SIGQUIT
#   LONGCAT_RESOLVER       the DNS server, if not the system's
set -euf

folder=$(mktemp -d)
resolver=${LONGCAT_RESOLVER:-$(awk '$1 == "nameserver" { print ($2 ~ /:/ ? "[" $2 "]" : $2); exit }' /etc/resolv.conf)}
servers=
for replica in ${LONGCAT_REPLICAS:?list the replicas}; do
    case $replica in
    *[!A-Za-z0-9.:_-]*) echo "balancer: '$replica' is not a host or host:port. Separate replicas by spaces." >&2 && exit 2 ;;
    *:*) ;;
    *) replica=$replica:${LONGCAT_PORT:-8000} ;;
    esac
    case $replica in *[A-Za-z]*) replica="$replica resolve" ;; esac
    servers="$servers server $replica fail_timeout=5s;"
done

cat >"$folder/nginx.conf" <<EOF
daemon off;
pid $folder/pid;
worker_processes 2;
worker_shutdown_timeout ${LONGCAT_DRAIN_SECONDS:-300}s;
events { worker_connections 8192; }
http {
    access_log off;
    client_body_temp_path $folder/body;
    proxy_temp_path $folder/proxy;
    fastcgi_temp_path $folder/fastcgi;
    uwsgi_temp_path $folder/uwsgi;
    scgi_temp_path $folder/scgi;
    ${resolver:+resolver $resolver valid=2s;}
    upstream replicas {
        zone replicas 1m;
        hash \$conversation consistent;
        $servers
    }
    server {
        listen ${LONGCAT_LISTEN:-8080};
EOF
cat >>"$folder/nginx.conf" <<'EOF'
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
    map $http_x_session_id $conversation {
        "" $first_user_message;
        default $http_x_session_id;
    }
    map $request_body $first_user_message {
        '~(?|"role":\s*"user",\s*"content":[^"]{0,40}(?:"type":\s*"text",\s*"text":\s*|"text":\s*)?"((?:[^"\x5c]++|\x5c.)*+)|"content":\s*"((?:[^"\x5c]++|\x5c.)*+)",\s*"role":\s*"user")' $1;
        default $request_id;
    }
}
EOF
exec nginx -e stderr -c "$folder/nginx.conf" "$@"
