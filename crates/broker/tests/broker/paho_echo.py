"""Echo one message as device `a` at QoS 2, then exit without a DISCONNECT."""

import ssl
import sys

from paho.mqtt.client import CallbackAPIVersion, Client, MQTTProtocolVersion

protocol_level, port, ca_file = sys.argv[1:]
tls = ssl.create_default_context(cafile=ca_file)
tls.verify_flags |= ssl.VERIFY_X509_STRICT

client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTProtocolVersion(int(protocol_level)))
client.tls_set_context(tls)
client.username_pw_set("a", "a-token")
client.will_set("up/a", "gone", qos=1)
client.on_connect = lambda *_: client.subscribe("down/+", qos=1)
client.on_message = lambda _, __, message: client.publish("up/a", message.payload, qos=2)
client.on_publish = lambda *_: sys.exit()
client.connect("127.0.0.1", int(port))
client.loop_forever()
