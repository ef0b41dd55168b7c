import pytest

from ray_notify.policy.opt_out_text import is_opt_out_request

OPT_OUT_TEXTS = """
please stop texting me
Please stop
STOP IT!!!
stop stop stop
Stoooop 🛑
ＳＴＯＰ please
Who is this? Stop.
I said stop
Stop John Smith
I asked you to stop
Can you not text me
unsuscribe
Can you please stop sending me these?
can you stop
Stop the messages
stop all these annoying texts
I want these texts to stop
No more texts please
no more
Don\u2019t text me again
do not contact me
Do not text
Never message this number
Please don't send me any more offers
I don't want these messages
I no longer wish to receive marketing
I don't want you texting me
unsubscribe me
How do I opt out of this?
Take me off your list
take my number off the mailing list
remove me
Please remove me from your list
I'd like to be removed from this list
Delete my number
I revoke my consent
I never signed up for this
leave me alone
Wrong number
Not interested, thanks
Thanks for the code but quit messaging me
Don't call, stop texting
How do I stop these?
Dude stop
can u stop
Please stop for now
S.T.O.P
🛑
wrong #
stoptexting me
I would like these to stop
Don't send me this
Don't bother me
I'd rather not get texts
Put me on your do not call list
Take me out of your list
remove from list
Hör auf, mir zu schreiben
No me envíen más mensajes
BAJA
Arrêt
Arrêtez de m'envoyer des SMS
Bitte keine SMS mehr
Não quero mais receber
"""
OTHER_TEXTS = """
Thanks!
see you at the bus stop
I'll stop by the store at 5
Can I stop by tomorrow?
Stop by any time
Please stop the driver at the gate
Please don't stop texting me
I don't want to unsubscribe
Don't take me off the list
I didn't mean to opt out
Please cancel my appointment
When does the sale end?
My card stopped working
I didn't get the code, text me again
I don't want the blue one
Is it a non-stop flight?
Remove the second item from my order
Don't forget to text me when it ships
Liked “20% off today. Reply STOP to opt out”
👍 to “20% off today. Reply STOP to opt out”
Why did you stop texting me?
Can you drop me off at the station
Stop payment on my check
The end of the message was cut off
You sent the wrong number of items
Delivered to the wrong person
Vivo en la planta baja
123456
"""


@pytest.mark.parametrize("text", OPT_OUT_TEXTS.strip().splitlines())
def test_an_opt_out_request_is_recognized(text):
    assert is_opt_out_request(text)


@pytest.mark.parametrize("text", ["", *OTHER_TEXTS.strip().splitlines()])
def test_other_text_is_not_an_opt_out_request(text):
    assert not is_opt_out_request(text)
