"""A small web app, which runs in the workspace."""

import http.server
import time
import urllib.parse

FORM = """<title>Orders</title><style>
body { font: 20px sans-serif; margin: 60px auto; width: 520px; background: #e6f4ea }
input, button { font: inherit; display: block; margin: 6px 0 22px; padding: 10px; width: 100% }</style>
<h1>New order 🧾 注文</h1><form method=post>
Name<input name=name autofocus autocomplete=off>Item<input name=item autocomplete=off><button>Order</button>
</form>"""
EVENTS = """<body style="height: 9000px; margin: 0; background: #e6f4ea">Events<script>
let sent = Promise.resolve();
const note = text => sent = sent.then(() => fetch('/note?' + encodeURIComponent(text)));
onmousedown = e =>
  note(`down ${e.button} ${e.detail} ${e.screenX},${e.screenY}${e.shiftKey ? ' shift' : ''}`);
onmouseup = e => e.button || e.detail > 1 || note(`up ${e.screenX},${e.screenY}`);
onkeydown = e => e.repeat || note(`key ${e.key}${e.ctrlKey ? ' ctrl' : ''}`);
onwheel = e => note(`wheel ${Math.sign(e.deltaX)},${Math.sign(e.deltaY)}`);
oncontextmenu = e => e.preventDefault();
</script>"""
LATE = """<style>@font-face { font-family: Web; src: url(/font) }</style>
<body style="background: #00f"><p id=state>loading</p><input id=field><img id=dot src=/dot><img src=/never>
<script>setTimeout(() => {
  state.textContent = 'done'; field.value = 'filled'; field.focus(); document.body.style.background = '#0f0';
}, 500)</script>"""
FICKLE = """<p id=state>done</p><script>
const flip = () => { state.textContent = state.textContent == 'done' ? 'no' : 'done';
setTimeout(flip, 7) }; flip()</script>"""
PAGES = {
    "/": FORM,
    "/events": EVENTS,
    "/late": LATE,
    "/fickle": FICKLE,
    "/scripted": "<body><script>alert(1); document.body.append('東京 ' + innerWidth)</script>",
    "/redirect": "<script>location = '/scripted'</script>",
    "/spin": "<script>for (;;);</script>",
    "/dot": "<svg xmlns='http://www.w3.org/2000/svg' width='4' height='4'/>",
}


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, body, kind="text/html; charset=utf-8"):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body)

    def note(self, text):
        with open("notes", "a") as notes:
            print(text, file=notes)

    def do_GET(self):
        path, _, query = self.path.partition("?")
        if query:
            self.note(urllib.parse.unquote(query))
        if path == "/never":
            time.sleep(3600)
        elif path == "/font":
            with open("/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf", "rb") as font:
                self.answer(font.read(), "font/ttf")
        else:
            self.answer(PAGES.get(path, "").encode(), *["image/svg+xml"] * (path == "/dot"))

    def do_POST(self):
        order = dict(urllib.parse.parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.note(f"{order.get('name')}: {order.get('item')}")
        self.answer(b"<h1>Thank you</h1>")


if __name__ == "__main__":
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
    print(flush=True)
    server.serve_forever()
